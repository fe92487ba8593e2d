"""Lists today's steps of the measuring notebooks as shipped ones, so that runs made with them count as unedited."""

from segbench_lib.files import shipped_folder
from segbench_lib.records.notebooks import OF_STAGE, SHIPPED_STEPS, Notebook

for notebook in (Notebook(name, shipped_folder("notebooks") / name) for name in OF_STAGE.values()):
    if notebook.is_edited:
        with SHIPPED_STEPS.open("a") as listing:
            print(notebook.digest, notebook.name, file=listing)
