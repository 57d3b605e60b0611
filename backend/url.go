package backend

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// DialFunc opens a connection to a server. TLS, where asked for, goes on top.
type DialFunc = func(ctx context.Context, network, addr string) (net.Conn, error)

// URL is a parsed and checked dlock URL.
type URL struct {
	// Scheme is in lower case, and as it was registered: redis for valkey:// and unix://.
	Scheme string
	// Hosts are distinct, in lower case, and have a port. A Unix socket, which only
	// redis can have, is its path.
	Hosts []string
	// Username and Password are the login at the time of Open.
	Username, Password string
	// Credentials is nil unless the login can change while the backend is open, as
	// with password_file. [URL.Login] asks it.
	Credentials func(context.Context) (user, password string, err error)
	// Require is what the parameter and the option of that name ask for. dlock.Open
	// enforces it. A backend may take more care to keep these guarantees up to date.
	Require Guarantees
	// Path has no slash at either end. A driver with no use for it refuses it.
	Path string
	// Settings are as given, not yet resolved.
	Settings Settings
	// TLS is nil unless a tls parameter asks for it. Without tls_server_name,
	// its ServerName is empty: use the host that is dialled.
	// [URL.ClientTLS] does that, and also follows a renewal of the tls_ca file.
	TLS *tls.Config
	// Params holds the driver's own parameters.
	Params map[string]string
	// Dial is never nil. A driver makes all its connections with it.
	Dial DialFunc

	driver    Driver
	parsedTLS *tls.Config
	roots     func() *x509.CertPool // reads tls_ca; nil without it
}

var (
	schemePattern = regexp.MustCompile(`^[a-z][a-z0-9+.-]{0,31}$`)
	hostPattern   = regexp.MustCompile(`^[\pL\pN._-]+$`)
)

// mistakes are the usual ways to mistype a URL. They are looked for only in one
// that is wrong, and their advice quotes nothing of it.
var mistakes = []struct {
	pattern *regexp.Regexp
	advice  string
}{
	{regexp.MustCompile(`^["'<]`), "it starts with a quote or a bracket; leave those out"},
	{regexp.MustCompile(`^\w+=`), "it starts with the name of a variable; give only the value"},
	{regexp.MustCompile(`^\$|^[^/]*://([^/?]*@)?[^/?@]*[${][^/?@]*([/?][^@]*)?$`), "it has a variable that was not expanded"},
	{regexp.MustCompile(`^[\w+]+:(/[^/]|\\)|^[\w+]+//`), "the scheme must be followed by ://, as in redis://localhost:6379"},
	{regexp.MustCompile(`^[^/]*://([^/?]*@)?[^/?@]*[&=][^/?@]*$`), "the parameters must follow a ?, as in redis://localhost?ttl=10s"},
	{regexp.MustCompile(`(?i)^(redis|valkey):///[^?]*\.sock`), "a socket has a scheme of its own, as in unix:///run/redis.sock"},
	{regexp.MustCompile(`#insecure$`), "in place of #insecure, write ?skip_verify=true"},
}

// innerScheme finds a host that has a scheme of its own, as etcd's tools write them.
var innerScheme = regexp.MustCompile(`(?i)^([^?]*[,;@ ])?[a-z][a-z0-9+]*://`)

// ParseURL parses a URL of a registered scheme. Its errors are [Permanent], and
// quote no part that could be a password, however mistyped the URL is.
func ParseURL(raw string) (*URL, error) {
	raw = strings.TrimSpace(raw)
	u, err := parseURL(raw)
	if err == nil {
		return u, nil
	}
	for _, m := range mistakes {
		if m.pattern.MatchString(raw) {
			err = errors.New(m.advice)
			break
		}
	}
	return nil, Permanent(fmt.Errorf("bad URL: %w", err))
}

// Open opens the backend with the driver of the URL's scheme.
func (u *URL) Open(ctx context.Context) (Backend, error) {
	current := *u
	if u.driver.Port != "" {
		var err error
		if current.Username, current.Password, err = u.Login(ctx); err != nil {
			return nil, err
		}
	}
	return u.driver.Open(ctx, &current)
}

// String returns the scheme and the hosts, which are safe to log.
func (u *URL) String() string { return u.Scheme + "://" + strings.Join(u.Hosts, ",") }

func parseURL(raw string) (*URL, error) {
	if raw == "" {
		return nil, errors.New("it is empty; want one such as redis://localhost:6379 or mem://")
	}
	scheme, rest, ok := strings.Cut(raw, "://")
	scheme = strings.ToLower(scheme)
	if !ok || !schemePattern.MatchString(scheme) {
		return nil, errors.New("it must start with a scheme, as in redis://localhost:6379")
	}
	dialect := dialectOf(scheme)
	scheme = dialect.scheme
	driver, err := lookup(scheme)
	if err != nil {
		return nil, err
	}

	if innerScheme.MatchString(rest) {
		return nil, fmt.Errorf("a host has a scheme of its own, such as http://; write %s://host1,host2, and add ?tls=true in place of https", scheme)
	}

	// net/url refuses some host lists, so the authority is cut out first.
	end := strings.IndexAny(rest+"/", "/?")
	authority, tail := rest[:end], rest[end:]
	if strings.Contains(tail, "@") || strings.Contains(rest, "#") {
		return nil, errors.New("write / ? # @ in a password or a parameter as %2F %3F %23 %40")
	}
	if strings.HasPrefix(tail, "/,") {
		return nil, errors.New("a host is followed by a slash; separate hosts with commas alone")
	}
	at := strings.LastIndex(authority, "@")
	parsed, err := url.Parse("x://" + authority[:at+1] + "x" + tail)
	if err != nil { // its text would quote the password
		return nil, errors.New("the credentials or the path have a character that must be percent-encoded, such as a space or %")
	}

	u := &URL{
		Scheme:   scheme,
		Username: parsed.User.Username(),
		Path:     strings.Trim(parsed.Path, "/ "),
		Dial:     new(net.Dialer).DialContext,
		driver:   driver,
	}
	u.Password, _ = parsed.User.Password()
	if driver.Port == "" && at >= 0 {
		return nil, fmt.Errorf("%s:// takes no credentials", scheme)
	}
	if dialect.socket {
		err = u.useSocket(authority[at+1:], parsed.Path)
	} else {
		u.Hosts, err = parseHosts(authority[at+1:], driver.Port)
	}
	if err != nil {
		return nil, err
	}
	return u, u.parseParams(parsed.RawQuery, dialect.tls || scheme == "rediss")
}

func parseHosts(list, defaultPort string) ([]string, error) {
	var hosts []string
	for host := range strings.SplitSeq(list, ",") {
		if host = strings.TrimSpace(host); host == "" {
			continue
		}
		addr := strings.ToLower(host)
		if defaultPort != "" {
			var err error
			if addr, err = withPort(host, defaultPort); err != nil {
				return nil, fmt.Errorf("host %d %w", len(hosts)+1, err)
			}
		}
		if slices.Contains(hosts, addr) {
			return nil, fmt.Errorf("host %s is listed twice", addr)
		}
		hosts = append(hosts, addr)
	}
	if hosts == nil && defaultPort != "" {
		return nil, errors.New("it names no host")
	}
	return hosts, nil
}

// withPort gives an address one spelling. Its errors do not quote it, because
// "user:password" with the host forgotten ends up here.
func withPort(addr, defaultPort string) (string, error) {
	host, port, err := net.SplitHostPort(addr)
	if err != nil {
		host = strings.TrimSuffix(strings.TrimPrefix(addr, "["), "]")
	}
	if _, notIP := netip.ParseAddr(host); err != nil && notIP != nil && strings.Count(addr, ":") > 1 {
		return "", errors.New("has more than one colon; separate hosts with commas, put @ after a password, and / before a database")
	}
	if port == "" {
		port = defaultPort
	}
	n, err := strconv.ParseUint(port, 10, 16)
	if err != nil || n == 0 {
		return "", errors.New("has a port that is not a number from 1 to 65535")
	}
	if ip, err := netip.ParseAddr(strings.Replace(host, "%25", "%", 1)); err == nil {
		host = ip.String()
	} else if host = strings.ToLower(host); !hostPattern.MatchString(host) {
		return "", errors.New("is not a name or an IP address; separate hosts with commas")
	}
	return net.JoinHostPort(host, strconv.FormatUint(n, 10)), nil
}
