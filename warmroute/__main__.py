from warmroute.cli import main

main(prog_name="warmroute")
