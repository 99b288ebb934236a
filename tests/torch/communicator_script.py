"""Runs the cases on an mpi4py sub-communicator: the last and the first of three processes."""

if __name__ == "__main__":
    from mpi4py import MPI

    transport = MPI.COMM_WORLD
    trainers = transport.Split(transport.rank % 2, key=-transport.rank)
    if transport.rank != 1:
        import dropin_cases

        import hvd_sparse.torch as hvd

        def init():
            hvd.init(comm=trainers)
            assert (hvd.rank(), hvd.size()) == (int(transport.rank == 0), 2)

        dropin_cases.main(init)
