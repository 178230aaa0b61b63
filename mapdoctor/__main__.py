"""`python -m mapdoctor`."""

import sys

from mapdoctor.cli import main

sys.exit(main())
