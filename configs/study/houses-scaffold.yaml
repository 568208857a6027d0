# Does the scaffold help, and if so, is it the reconstruction or only the extra tokens?
extends: common/houses.yaml
title: With the scaffold, without it, and with queries alone
rows: [baseline, full, no-reconstruction]
