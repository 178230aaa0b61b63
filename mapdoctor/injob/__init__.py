"""All that runs inside the user's processes. It imports only `wire`."""
