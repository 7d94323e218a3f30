from dsrepro.cli import main

main()
