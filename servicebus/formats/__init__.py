"""What servicebus stores. Users keep this data across upgrades, so a change here needs a migration."""
