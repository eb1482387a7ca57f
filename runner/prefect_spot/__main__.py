from prefect_spot.cli import main

main()
