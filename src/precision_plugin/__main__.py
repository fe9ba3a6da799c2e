from precision_plugin._cli import main

raise SystemExit(main())
