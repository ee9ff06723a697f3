from efface.cli import main

main(prog_name="efface")
