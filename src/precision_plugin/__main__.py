from precision_plugin._tools.cli import main

raise SystemExit(main())
