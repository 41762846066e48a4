from rlaunch.cli.app import main

main()
