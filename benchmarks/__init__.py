"""Times parallel-device beside its peers. Run `make bench ARGS=--help`.

    rows              what is timed, beside whom, and how fast it must be
    workloads         the rows' inputs, and serial NumPy's answers (also `applications`)
    implementations/  each workload in each library, as a `case.Case`
    timing            the harness, which interleaves the rounds and prints the table
    team, runner      an implementation's processes, and the program that they run
    trial             one row in such a process: loading, timing and checking it
    studies/          memory, growth and checkpoints, which have tables of their own

`cluster_model` and `gpu` are commands of their own.

To add a row, give it an entry in `rows.ROWS`, and give each implementation that the entry names a
function called after its workload. New inputs and their serial answer go in `workloads`.
"""
