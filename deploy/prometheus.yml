global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files: [alerts.yml]

scrape_configs:
  # Each replica is scraped by itself: through the proxy, counters would jump between replicas.
  - job_name: reckv
    static_configs:
      - targets: ["127.0.0.10:8000", "127.0.0.11:8000", "127.0.0.12:8000"]
  - job_name: haproxy
    static_configs:
      - targets: ["127.0.0.1:8404"]
