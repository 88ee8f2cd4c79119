"""``python -m bayesrobust``."""

from bayesrobust.cli import main

raise SystemExit(main())
