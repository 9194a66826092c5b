import sys

from dcgemm.cli.main import main

sys.exit(main())
