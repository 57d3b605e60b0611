package backend

// People have a REDIS_URL before they have dlock, written for go-redis, redis-py or
// another client. This file reads those spellings whose meaning is plain.

import (
	"errors"
	"fmt"
	"slices"
	"strings"
)

// A dialect is another client's scheme for one of dlock's.
type dialect struct {
	scheme string
	tls    bool
	socket bool // the path is that of a Unix socket
}

var dialects = map[string]dialect{
	"valkey":    {scheme: "redis"},
	"valkeys":   {scheme: "rediss"},
	"redis+tls": {scheme: "rediss"},

	"unix":         {scheme: "redis", socket: true},
	"redis+unix":   {scheme: "redis", socket: true},
	"valkey+unix":  {scheme: "redis", socket: true},
	"redis+socket": {scheme: "redis", socket: true},

	"valkey+sentinel":  {scheme: "redis+sentinel"},
	"rediss+sentinel":  {scheme: "redis+sentinel", tls: true},
	"valkeys+sentinel": {scheme: "redis+sentinel", tls: true},
	"valkey+cluster":   {scheme: "redis+cluster"},
	"rediss+cluster":   {scheme: "redis+cluster", tls: true},
	"valkeys+cluster":  {scheme: "redis+cluster", tls: true},
}

// dialectOf leaves a scheme to a driver that has registered it.
func dialectOf(scheme string) dialect {
	registry.RLock()
	defer registry.RUnlock()
	if _, taken := registry.drivers[scheme]; !taken && dialects[scheme].scheme != "" {
		return dialects[scheme]
	}
	return dialect{scheme: scheme}
}

// redisSynonyms are other clients' names for dlock's parameters.
var redisSynonyms = map[string]string{
	"database": "db", "virtual_host": "db",
	"ssl": "tls", "ssl_ca_certs": "tls_ca", "ssl_certfile": "tls_cert", "ssl_keyfile": "tls_key",
	"ssl_cert_reqs": "skip_verify", // with other values
}

// redisTuning are parameters for another client's pool, time limits and replies. They
// do not say which server or login is meant, and dlock sets its own by the TTL.
var redisTuning = []string{
	"client_name", "conn_max_idle_time", "conn_max_lifetime", "dial_timeout", "max_active_conns", "max_idle_conns",
	"max_redirects", "max_retries", "max_retry_backoff", "min_idle_conns", "min_retry_backoff", "pool_fifo", "pool_size",
	"pool_timeout", "protocol", "read_timeout", "write_timeout",
	"decode_responses", "encoding", "health_check_interval", "max_connections", "retry_on_timeout",
	"socket_connect_timeout", "socket_keepalive", "socket_timeout", "timeout", "family",
}

func (u *URL) isRedis() bool { return packageOf[u.Scheme] == "redis" || u.Scheme == "redlock" }

// translateRedis returns a parameter as dlock spells it. The key is empty if nothing
// is left to do about it.
func (u *URL) translateRedis(key, value string) (string, string, error) {
	switch {
	case slices.Contains(redisTuning, key):
		return "", "", nil
	case key == "username":
		return "", "", setOnce(&u.Username, key, value)
	case key == "password":
		return "", "", setOnce(&u.Password, key, value)
	case key == "master_name":
		return "", "", errors.New("in place of master_name, write redis+sentinel://host1,host2/mastername")
	case key == "addr":
		return "", "", errors.New("in place of addr, list the hosts with commas, as in redis+cluster://host1,host2")
	case key == "ssl_cert_reqs":
		switch strings.TrimPrefix(strings.ToLower(strings.TrimSpace(value)), "cert_") {
		case "none":
			value = "true"
		case "required", "optional": // the same for a client
			value = "false"
		default:
			return "", "", errors.New("ssl_cert_reqs must be required or none")
		}
	}
	if ours, ok := redisSynonyms[key]; ok {
		key = ours
	}
	return key, value, nil
}

func setOnce(field *string, key, value string) error {
	if *field != "" && *field != value {
		return fmt.Errorf("the %s is given twice, and not the same", key)
	}
	*field = value
	return nil
}

// useSocket takes the path for the address.
func (u *URL) useSocket(host, path string) error {
	if path = strings.TrimRight(path, "/"); host != "" || path == "" {
		return errors.New("a socket needs its whole path and no host, as in unix:///run/redis.sock?db=0")
	}
	u.Hosts, u.Path = []string{path}, ""
	return nil
}
