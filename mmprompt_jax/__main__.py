from mmprompt_jax.cli import main

main()
