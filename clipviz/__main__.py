import sys

from clipviz.cli import main

sys.exit(main())
