from mmprompt_jax.cli.main import main

main()
