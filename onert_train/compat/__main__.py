import sys

from onert_train.compat.command import main

sys.exit(main())
