import json
import os

# The test that starts the project says where its database is, and may add any setting of that.
DATABASES = {"default": json.loads(os.environ["DATABASE"])}
INSTALLED_APPS = ["tests.contrib.django_project", "servicebus.contrib.django"]
ROOT_URLCONF = "tests.contrib.django_project.views"
SECRET_KEY = "only a test"
DEFAULT_AUTO_FIELD = "django.db.models.AutoField"
