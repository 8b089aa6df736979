from fabrepro.cli.main import main

main()
