package backend

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
)

// parseTLS turns TLS on for any tls parameter, so that a CA is never given and
// then silently unused.
func (u *URL) parseTLS(tlsScheme bool) error {
	param := func(key string) string { return strings.TrimSpace(u.Params[key]) }
	given := func(key string) bool { _, ok := u.Params[key]; return ok }
	on := tlsScheme || slices.ContainsFunc(tlsParams[1:], given)
	if given("tls") {
		asked, err := strconv.ParseBool(strings.ToLower(param("tls")))
		if err != nil {
			return errors.New("tls must be true or false")
		}
		if on && !asked {
			return errors.New("tls=false contradicts the scheme or another tls parameter")
		}
		on = asked
	}
	if !on {
		return nil
	}

	u.TLS = &tls.Config{MinVersion: tls.VersionTLS12, ServerName: param("tls_server_name")}
	u.parsedTLS = u.TLS
	if given("tls_ca") {
		if err := u.trust(param("tls_ca")); err != nil {
			return fmt.Errorf("tls_ca: %w", withoutPath(err))
		}
	}
	if given("tls_cert") != given("tls_key") {
		return errors.New("tls_cert and tls_key go together")
	}
	if given("tls_cert") {
		if err := u.present(param("tls_cert"), param("tls_key")); err != nil {
			return fmt.Errorf("tls_cert or tls_key: %w", withoutPath(err))
		}
	}
	return nil
}

// parseSkipVerify follows parseTLS. It does not turn TLS on: in go-redis's URLs, which
// it comes from, the scheme alone does that.
func (u *URL) parseSkipVerify() error {
	text, given := u.shared("skip_verify")
	if !given {
		return nil
	}
	_, hasCA := u.Params["tls_ca"]
	switch skip, err := strconv.ParseBool(strings.ToLower(text)); {
	case err != nil:
		return errors.New("skip_verify must be true or false")
	case !skip:
	case u.TLS == nil:
		return errors.New("skip_verify is on, but TLS is off; use rediss:// or add tls=true")
	case hasCA:
		return errors.New("skip_verify contradicts tls_ca")
	default:
		u.TLS.InsecureSkipVerify = true
	}
	return nil
}

// present makes each handshake show the certificate that is in the files then.
func (u *URL) present(certFile, keyFile string) error {
	current, err := reloading(func(read readFile) (*tls.Certificate, error) {
		cert, certErr := read(certFile)
		key, keyErr := read(keyFile)
		if err := errors.Join(certErr, keyErr); err != nil {
			return nil, err
		}
		pair, err := tls.X509KeyPair(cert, key) // fails for a new certificate beside the old key
		return &pair, err
	})
	if err != nil {
		return err
	}
	u.TLS.Certificates = []tls.Certificate{*current()}
	u.TLS.GetClientCertificate = func(request *tls.CertificateRequestInfo) (*tls.Certificate, error) {
		if pair := current(); request.SupportsCertificate(pair) == nil {
			return pair, nil
		}
		return new(tls.Certificate), nil // none, as crypto/tls would choose
	}
	return nil
}

// trust sets the authorities that servers are checked against.
func (u *URL) trust(caFile string) (err error) {
	u.roots, err = reloading(func(read readFile) (*x509.CertPool, error) {
		pem, err := read(caFile)
		roots := x509.NewCertPool()
		if err == nil && !roots.AppendCertsFromPEM(pem) {
			err = errors.New("the file has no PEM certificate")
		}
		return roots, err
	})
	u.TLS.RootCAs = u.roots()
	return err
}

// ClientTLS returns the configuration for one new connection to addr, or nil if
// TLS is off. It is a copy of TLS that names the server, and has the authorities
// that are in the tls_ca file now.
func (u *URL) ClientTLS(addr string) *tls.Config {
	config := u.TLS.Clone()
	if config == nil {
		return nil
	}
	if config.ServerName == "" {
		config.ServerName, _, _ = net.SplitHostPort(addr) // with no name, the handshake fails
	}
	if u.roots != nil && u.TLS == u.parsedTLS { // a caller may have put in a configuration of its own
		config.RootCAs = u.roots()
	}
	return config
}

type readFile = func(name string) ([]byte, error)

// reloading calls load now, and again at each call of current. While the files
// are missing or half written, current returns what they last held.
func reloading[T any](load func(readFile) (*T, error)) (current func() *T, err error) {
	first, err := load(os.ReadFile)
	var last atomic.Pointer[T]
	last.Store(first)
	return func() *T {
		if fresh, err := load(readWhole); err == nil {
			last.Store(fresh)
		}
		return last.Load()
	}, err
}

// readWhole refuses a file that ends inside a PEM block. The parsers would take
// the blocks before it for the whole chain.
func readWhole(name string) ([]byte, error) {
	pem, err := os.ReadFile(name)
	if bytes.Count(pem, []byte("-----BEGIN")) != bytes.Count(pem, []byte("-----END")) {
		err = errors.New("the file is half written")
	}
	return pem, err
}

// withoutPath keeps a key that was pasted in place of its file name out of the error.
func withoutPath(err error) error {
	if pathErr, ok := errors.AsType[*os.PathError](err); ok {
		return pathErr.Err
	}
	return err
}
