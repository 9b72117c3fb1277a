"""The limits of tenants, across all routers."""
