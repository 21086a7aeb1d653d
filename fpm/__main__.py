from fpm.cli.main import main

main(prog_name="fpm")
