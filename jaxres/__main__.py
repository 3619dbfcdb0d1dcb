"""`python -m jaxres`."""

import sys

from jaxres.cli.main import main

sys.exit(main())
