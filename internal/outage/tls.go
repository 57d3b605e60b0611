package outage

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"

	"github.com/dlock/dlock/backend"
)

// refusals are the TLS alerts by which a server rejects this client's settings.
// The numbers are those of RFC 8446, section 6.
var refusals = []tls.AlertError{
	40,  // handshake_failure
	42,  // bad_certificate
	43,  // unsupported_certificate
	44,  // certificate_revoked
	45,  // certificate_expired
	46,  // certificate_unknown
	48,  // unknown_ca
	49,  // access_denied
	70,  // protocol_version
	71,  // insufficient_security
	116, // certificate_required
}

// TLS returns a permanent error that names the setting to check, if err is a TLS
// failure that waiting will not cure. Otherwise it returns nil.
func TLS(err error) error {
	// go-redis takes off the error that crypto/tls puts around these.
	if errors.As(err, new(*tls.CertificateVerificationError)) || errors.As(err, new(x509.UnknownAuthorityError)) ||
		errors.As(err, new(x509.HostnameError)) || errors.As(err, new(x509.CertificateInvalidError)) {
		return backend.Permanent(fmt.Errorf("the server's certificate is not accepted; check tls_ca and tls_server_name: %w", err))
	}
	if _, ok := errors.AsType[tls.RecordHeaderError](err); ok {
		return backend.Permanent(fmt.Errorf("the server does not speak TLS on this port: %w", err))
	}
	// crypto/tls does not export the type of an alert that it has received.
	if op, ok := errors.AsType[*net.OpError](err); ok && op.Op == "remote error" {
		for _, alert := range refusals {
			if op.Err.Error() == alert.Error() {
				return backend.Permanent(fmt.Errorf("the server refused the TLS handshake; check tls_cert and tls_key: %w", err))
			}
		}
	}
	return nil
}
