"""A Django project. Its tests run in processes of their own, since Django's settings are global."""
