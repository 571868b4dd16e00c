from lorakeet_cli.main import main

raise SystemExit(main())
