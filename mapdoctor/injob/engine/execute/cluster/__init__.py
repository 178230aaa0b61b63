"""Workers on the nodes of a Dask cluster. A node is one Dask worker.

this machine                            scheduler       each node
job --- link (Dask's client) ---------- queues -------- lease (a Dask task) --- agent --- workers
 |                                                                                |          |
 |                                                                           supervisor      |
 +----------------------------- shared folder: the function, rows, pieces -------------------+

executor, nodes, admission, setup, connection     in the job
link                                              in a process of its own, so that the job has no thread of Dask's
lease                                             in the Dask worker
agent                                             in a child of the Dask worker, which forks the workers
"""
