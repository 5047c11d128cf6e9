"""The command line of a checkout: `python launch.py --help`."""

from mmprompt_jax.cli.main import main

if __name__ == "__main__":
    main()
