"""`python -m dapt`"""

from dapt.cli import main

if __name__ == "__main__":
    main()
