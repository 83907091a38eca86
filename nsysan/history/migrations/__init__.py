"""Alembic's scripts. `database.py` runs them, so there is no alembic.ini."""
