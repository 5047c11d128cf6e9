"""The stacked head: several different learners on frozen encoders, combined by cross-validation.

This is stacked generalisation (Wolpert, 1992), with weights that depend on which inputs a row has.

    method.py             The `Method`, and the Flax head that applies what was fitted.
    model.py              Applies a fitted stack, and says what its arrays are.
    fitting.py            Chooses the learners for each input, and fits them.
    learner.py            What every learner is given and returns.
    kernel_ridge.py       A learner on one input's vector.
    counts.py             A learner on a text's words and word pairs, or on a table's categories.
    trees.py              A learner that finds the columns of a table that matter.
    network.py            A learner on all the inputs together.
    mixture.py            The formulas that calibrate each learner and combine them.
    weighing.py           Fits those on held-out scores, in real and simulated missing cases.
    folds.py              Divides the rows for cross-validation.
    regression_scale.py   Chooses the scale of a regression's labels.
    earlier_run.py        Takes over the learners of the run in `train.init_from`.

Each learner's `predict` takes NumPy or JAX arrays, so fitting and the model share it.
"""
