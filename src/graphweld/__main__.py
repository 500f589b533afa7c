import sys

from graphweld.cli import main

sys.exit(main())
