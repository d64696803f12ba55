"""How each kind of kernel cuts its work into tiles and shares them among cores."""
