from flagprompt.cli import main

main()
