from mvdist.cli import main

raise SystemExit(main())
