import sys

from onert_train.cli import main

sys.exit(main())
