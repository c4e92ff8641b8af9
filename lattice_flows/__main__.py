from lattice_flows.cli import main

main()
