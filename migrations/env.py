"""Runs migrations inside the transaction that `picket.app.db.database.Database` passes in."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], transactional_ddl=True)
context.run_migrations()
