from precision_plugin._extras.cli import main

raise SystemExit(main())
