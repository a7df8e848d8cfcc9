import sys

from sieveops._cli import main

sys.exit(main())
