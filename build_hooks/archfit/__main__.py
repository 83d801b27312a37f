from archfit.cli import main

raise SystemExit(main())
