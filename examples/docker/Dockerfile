# Copy this file beside your app. Its requirements.txt must include fpm-server.
FROM python:3.13-slim

ENV PYTHONUNBUFFERED=1
WORKDIR /srv/app
COPY requirements.txt .
RUN pip install --no-cache-dir -r requirements.txt
COPY . .
RUN python -m compileall -q .

USER 65534:65534
# The app is on 8000. Probes and metrics are on 9100, where /admin/ is off without admin.token.
EXPOSE 8000 9100
HEALTHCHECK CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:9100/readyz')"]

# fpm works as PID 1. Docker kills after 10 s unless told to wait: docker stop -t 35.
ENTRYPOINT ["fpm", "serve", "--listen", "0.0.0.0:8000", "-o", "admin.listen=0.0.0.0:9100"]
CMD ["myproject.wsgi:application"]
