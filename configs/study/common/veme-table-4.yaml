title: "Components, in questions (VEME, Table 4)"
rows: [veme, veme-no-vggt, veme-no-finetune, untrained]
columns: [questions]
