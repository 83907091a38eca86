"""Migrate inside the caller's transaction, which also holds the lock."""

from alembic import context

from nsysan.history.store import VERSION_TABLE

# Alembic runs this file under a name of its own. Imported as a module, it has no context.
if __name__ != "nsysan.history.migrations.env":
    context.configure(context.config.attributes["connection"], version_table=VERSION_TABLE)
    context.run_migrations()
