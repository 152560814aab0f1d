from tierstore.cli.main import main

main()
