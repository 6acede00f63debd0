# Asynchronous pushes and pulls, with a server in each worker.
mode: parameter_server
