"""Times parallel-device beside its peers. Run `make bench ARGS=--help`.

To add a row, give it an entry in `rows.ROWS`, and give each implementation that the entry names a
function called after its workload. New inputs and their serial answer go in `workloads`.
"""
