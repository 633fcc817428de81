import sys

from reckv.checkpoint.command import main

sys.exit(main())
