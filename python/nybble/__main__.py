from nybble._cli.main import main

raise SystemExit(main())
