from qmlxd.cli import main

main()
