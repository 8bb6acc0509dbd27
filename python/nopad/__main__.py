"""`python -m nopad`, which is also how torchrun starts the command."""

from nopad._cli.main import main

raise SystemExit(main())
