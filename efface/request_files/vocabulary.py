# ruff: noqa: RUF001
"""The words that Efface knows in column names and cells.

Most are English, German, French, Spanish, Italian, Dutch, Portuguese, Polish or Swedish, and
`normalise_phrase` normalises them. Messages quote a file only in these words, which name nobody.
"""

import re
import unicodedata

from efface.request_files.rows import Cause
from efface_registry.deadlines import Law

_MAX_PHRASE_LENGTH = 80
_CAMEL_CASE = re.compile(r"(?<=[a-z])(?=[A-Z])")
_WORD = re.compile(r"[^\W_]+")


def normalise_phrase(text: str) -> str:
    """Return `text` as lower-case words: `requestType` and `REQUEST_TYPE:` become equal."""
    unaccented = text
    if not text.isascii():
        letters = unicodedata.normalize("NFKD", text)
        unaccented = "".join(letter for letter in letters if not unicodedata.combining(letter))
    return " ".join(_WORD.findall(_CAMEL_CASE.sub(" ", unaccented).casefold()))


def extract_words(text: str) -> frozenset[str]:
    """Return the words of the column name `text`, without stop words."""
    if len(text) > _MAX_PHRASE_LENGTH:
        return frozenset()
    return frozenset(normalise_phrase(text).split()) - FILLER


def is_quotable(text: str) -> bool:
    """Return whether a message may quote `text`. Any cell, even a header, may be personal."""
    could_be_login = (
        "." in text and " " not in text and extract_words(text).isdisjoint(PERSON | REQUEST)
    )
    plain = re.fullmatch(r"[\w .?/+-]+", text) and not could_be_login
    return bool(plain and extract_words(text) and extract_words(text) <= _KNOWN)


def _set(text: str) -> frozenset[str]:
    return frozenset(map(normalise_phrase, text.split()))


FILLER = _set("""
    the of is was at on e de du des d l la le del della di da do der van am em el your ihre deine
    votre su tu tuo uw je seu din""")

# Column names

EMAIL = _set("""
    email emails mail mails emailaddress emailadresse mailadresse emailadres mailadres courriel
    correo posta post epost postadress sähköposti sähköpostiosoite почта пошта メール メールアドレス
    邮箱 电子邮件 電子郵件 이메일""")
ADDRESS = _set("""
    address addresses adresse adressen adres adress direccion indirizzo endereco electronico
    electronique elettronica eletronico primary contact электронная електронна""")
PERSON = _set("""
    subject subjects data user users customer customers client person member account consumer
    requester requestor identity external kunde kunden benutzer nutzer betroffene betroffener
    antragsteller utilisateur personne concernee demandeur usuario cliente interesado solicitante
    utente interessato richiedente gebruiker klant betrokkene utilizador titular uzytkownika
    klienta kund anvandare""")
NUMBER = _set("""
    id ids uuid guid number no nr num nummer numero numer identifier identifiant identificador
    identificativo identyfikator kennung""")
PERSON_ID = _set("""
    subject subjects userid username uid subjectid customerid login kundennummer kundennr kundenid
    benutzername benutzerid klantnummer gebruikersnaam kundnummer""")
STAFF = _set("""
    assignee assigned agent owner approver reviewer handler operator admin staff manager dpo by cc
    bearbeiter bearbeiterin responsable responsabile behandelaar""")
REQUEST = _set("""
    request requests ticket case dsar dsr privacy issue antrag antrags anfrage vorgang fall demande
    dossier solicitud caso richiesta pratica verzoek aanvraag pedido solicitacao wniosku arende""")
REQUEST_ID = _set("""
    requestid ticketid caseid antragsnummer vorgangsnummer ticketnummer aktenzeichen zaaknummer""")
REFERENCE = _set("ref reference referenz referencia riferimento referentie")
HELP_DESK = _set("requester requestor assignee")
RECEIVED = _set("""
    received receipt eingang eingangsdatum eingegangen recu recue reception recibido recibida
    recepcion ricevuto ricevuta ricezione ontvangen ontvangst ontvangstdatum recebido rececao
    recebimento otrzymania mottagen""")
CREATED = _set("""
    created creation submitted submission requested opened erstellt antragsdatum cree creee creado
    creacion creato creazione aangemaakt criado criacao utworzenia skapad""")
DATE = _set("date datum fecha data time timestamp datetime utc zeitstempel")
LAW = _set("""
    law regulation jurisdiction legislation gesetz rechtsgrundlage loi reglement reglementation ley
    normativa legge wet lei""")
EXTENDED = _set("extended extension verlangert prolonge prorrogado prorogato verlengd")
TYPE_OR_STATUS = _set("""
    type types status stage decision requesttype typ art antragsart antragstyp anfrageart
    entscheidung statut etat tipo estado stato soort situacao rodzaj""")
STEP = _set("approval verification review workflow processing current erasure deletion gdpr")
FLAG_CONTEXT = REQUEST | DATE | _set("identity id email legal flag has be to should")
TENANT = _set("tenant mandant")
CHOICE = _set("""
    request action operation event topic right rights exercised outcome result resolution verdict
    disposition option choice selection intent instruction kind anliegen aktion ergebnis recht
    code flag opt
    auswahl wunsch demande droit resultat choix solicitud accion derecho resultado richiesta azione
    diritto esito verzoek actie uitkomst pedido acao direito zadanie wynik atgard beslut""")
"""Names of columns that state a request or a decision if they hold words."""
DECISIVE = _set("""
    legal review verification validation check compliance clearance eligibility article wants wish
    intention enquiry inquiry contacting prufung controle""")
"""Words that make a column a type or status if its values differ, as in "ID check"."""
REASON = _set("""
    reason reasons why feedback grund warum motif raison pourquoi motivo perche reden waarom powod
    orsak anledning syy причина 理由 原因""")
FREE_TEXT = REASON | _set("""
    subject title summary message body description details note notes comment comments remark
    remarks betreff nachricht notiz notizen bemerkung bemerkungen anmerkung anmerkungen kommentar
    objet commentaire commentaires remarque remarques asunto mensaje nota notas comentario
    comentarios observaciones oggetto commento onderwerp opmerking opmerkingen toelichting assunto
    observacao observacoes uwagi komentarz anteckning anteckningar комментарий 備考 备注""")
_ENGLISH_ATTRIBUTE = _set("""
    name names first last full given family middle display surname firstname lastname nickname
    salutation gender age birth birthday phone telephone mobile street city town zip postcode
    postal country region county province division location language locale timezone currency
    company organisation organization employer department team group role job position office
    branch site store shop domain plan tier subscription package product segment cohort level
    source origin channel platform device browser app version campaign newsletter marketing
    subscribed subscriber active enabled premium vip paid paying trial beta admin mfa 2fa silent
    mode orders order total count amount balance spend points score size since seen updated
    modified signup joined registered priority deadline due assignee owner agent manager
    workspace brand industry sector project program programme course school cost centre center unit
    market website url ip via logins visits seats revenue value price""")
ATTRIBUTE = _ENGLISH_ATTRIBUTE | _set("""
    vorname nachname anrede telefon strasse stadt ort wohnort standort plz land sprache firma
    unternehmen abteilung tarif paket produkt filiale quelle kanal
    bundesland kanton branche nom prenom ville pays langue
    societe entreprise service equipe forfait offre abonnement formule nombre apellido apellidos
    telefono ciudad pais idioma empresa departamento equipo nome cognome citta paese lingua azienda
    reparto piano naam voornaam achternaam telefoon plaats woonplaats taal bedrijf afdeling
    sobrenome telefone cidade plano imie nazwisko miasto kraj dział namn fornamn efternamn stad
    avdelning navn nimi kaupunki maa jméno město név város nume oraș ad adı soyad isim şehir ülke
    nama kota όνομα πόλη имя фамилия фио город страна тариф місто שם الاسم नाम 氏名 名前 お名前
    会社名 部署 プラン 都道府県 姓名 城市 部门 公司 套餐 이름 성명 부서""")
"""Names of columns that describe a person or an account, and decide nothing."""
RESTORED = _set("""
    restored reactivated undeleted reinstated recovered wiederhergestellt reaktiviert restaure
    reactive restaurado reactivado ripristinato riattivato hersteld reativado""")
RESTORATION = RESTORED | _set("restore restoration reactivate reactivation undelete reinstatement")
"""Words of columns that say that a deleted account is in use again."""
GRACE_PERIOD = _set("grace cooling cooldown embargo karenzzeit schonfrist gracia")
SCHEDULE = GRACE_PERIOD | _set("""
    scheduled schedule planned effective execute execution geplant planifie prevu prevue programado
    programada programmato gepland agendado""")
"""Words of columns whose date is the earliest on which a row may be erased."""
REPRESENTATION = _set("""
    behalf represented representing representative guardian authorized_agent authorised_agent
    im_auftrag im_namen vertreter stellvertretend bevollmachtigter au_nom pour_le_compte mandataire
    en_nombre representante per_conto namens em_nome w_imieniu ombud""")
"""Terms of columns that say that one person makes the request for another."""
SELF = _set("""
    self me myself my_own my_own_behalf n/a none selbst mich mich_selbst moi moi_meme yo mezelf""")
ACTIVE = _set("active aktiv actif activo attivo actief ativo aktywny")
MAILING_LIST = _set("newsletter subscribed subscriber")
DECISION_DATE = RESTORATION | _set("updated modified changed closed resolved decided decision")
"""Words of columns that may say when a request was denied or withdrawn."""
ACCESS_FIELDS = _set("data_request orders_requested")
"""The fields that distinguish Shopify's access webhook from its erasure webhook."""

# Cells. None means that the value lets the row be erased.

YES = _set("true yes y 1 t x ja j wahr oui vrai si verdadero vero waar sim verdadeiro tak sant")
NO = _set("false no n 0 f nein falsch non faux falso nee onwaar nao nie nej falskt")

ERASURE = _set("""
    erasure erase delete deletion forget remove removal rtbf right_to_be_forgotten right_to_erasure
    right_to_delete request_to_delete data_deletion data_erasure account_deletion delete_my_data
    delete_account delete_data default_erasure_policy art_17 article_17 loschung loeschung loschen
    loschantrag effacement suppression droit_a_l_effacement supresion borrado eliminacion
    cancellazione verwijdering verwijderen wissen apagamento eliminacao exclusao usuniecie
    radering erasures deletions forgotten redact effacer effacez supprimer supprimez eliminar
    borrar suprimir cancellare eliminare elimina verwijder apagar excluir usun usunac radera
    datenloschung kontoloschung""")
_APPROVED = _set("""
    approved accepted granted genehmigt freigegeben approuve approuvee accepte acceptee aprobado
    aprobada approvato approvata goedgekeurd aprovado aprovada zatwierdzony godkand""")
_VERIFIED = _set("""
    verified confirmed identity_verified verifiziert bestatigt verifie verifiee verificado
    verificada verificato verificata geverifieerd zweryfikowany verifierad""")
_REFUSALS = {
    Cause.TEST: _set("test testing dummy testfall essai prueba prova teste"),
    Cause.ACCESS: _set("""
        access data_access subject_access sar right_to_know right_of_access right_to_access know
        default_access_policy art_15 article_15 auskunft acces acceso accesso inzage acesso dostep
        tillgang copy kopie copie copia datenauskunft"""),
    Cause.NOT_ERASURE: _set("""
        export portability data_portability download rectification correction update restriction
        restrict objection object consent opt_out optout opt_in do_not_sell do_not_sell_or_share
        unsubscribe complaint question berichtigung widerspruch einschrankung ubertragbarkeit
        portabilite opposition limitation rectificacion portabilidad oposicion rettifica
        portabilita opposizione rectificatie bezwaar retificacao sprostowanie rattelse
        correct rectify herunterladen telecharger descargar scaricare downloaden baixar"""),
    Cause.DENIED: _set("""
        denied rejected refused declined not_approved invalid spam abgelehnt refuse refusee rejete
        rejetee denegado denegada rechazado rechazada rifiutato rifiutata respinto respinta
        afgewezen geweigerd recusado rejeitado negado odrzucony avslagen"""),
    Cause.WITHDRAWN: _set("""
        withdrawn cancelled canceled revoked retracted zuruckgezogen storniert annule annulee
        retire retiree retirado retirada cancelado cancelada annullato annullata ritirato
        ingetrokken geannuleerd wycofany aterkallad"""),
    Cause.ON_HOLD: _set(
        "hold on_hold legal_hold paused suspended retain keep do_not_delete do_not_erase"
    ),
    Cause.UNVERIFIED: _set("""
        unverified not_verified unconfirmed identity_unverified verification_failed
        failed_verification pending_verification awaiting_verification
        unbestatigt nicht_verifiziert non_verifie
        non_verifiee no_verificado non_verificato niet_geverifieerd nao_verificado"""),
    Cause.PENDING: _set("""
        pending pending_approval awaiting_approval in_review under_review requires_input waiting
        draft ausstehend en_attente pendiente in_attesa in_afwachting pendente oczekujacy"""),
}
VERDICTS: dict[str, Cause | None] = dict.fromkeys(ERASURE | _APPROVED | _VERIFIED) | {
    value: cause for cause, values in _REFUSALS.items() for value in values
}
_ENGLISH_NEUTRAL = _set("""
    please i we want would like to you me my a an the all and of in full about have what send get
    request requests right account data personal information info details profile everything
    permanently user customer customers subject privacy gdpr ccpa dsar dsr""")
NEUTRAL = _ENGLISH_NEUTRAL | _set("""
    bitte ich mochte mein
    meine meiner meines alle und uber auf der des konto daten personenbezogenen antrag anfrage recht
    dsgvo je souhaite veux mon ma mes et de d du l la les compte donnees personnelles demande droit
    rgpd quiero mi mis y cuenta datos personales solicitud derecho il mio miei e dei dati personali
    richiesta diritto mijn en gegevens verzoek minha meus os conta dados pessoais pedido moje dane
    danych mitt mina uppgifter""")
"""Words that do not change a verdict: "Delete my account" means what "Delete" does."""
INQUIRY = _set("about have what send get uber")
"""Neutral beside another right, but "Information about deletion" requests no erasure."""
POSSESSIVE = _set("my mein meine meinen ma mon mi mia mijn minha meu")
AFFIRMATIVE = (
    ERASURE
    | _APPROVED
    | _VERIFIED
    | NEUTRAL
    | FLAG_CONTEXT
    | NUMBER
    | _set("""
    confirm confirmation that this understand agree deleted erased removed permanent requested
    orders""")
)
"""A column that is named in these words alone is in favour of erasure when it says yes."""
NEGATION = _set("""
    not no never dont t without except nicht kein keine nie ne pas non sans nao sin niet geen inte
    ej ikke ei ala nu nem jangan tidak не""")
RETENTION_TERMS = _set("""
    legal_hold on_hold litigation denied rejected withdrawn retain do_not_touch abgelehnt
    unverified not_verified not_confirmed""")
"""Terms that stop a row even in a column of `ATTRIBUTE`."""

FLAGS: dict[str, tuple[Cause | None, Cause | None]] = {
    **{name: (cause, None) for cause, names in _REFUSALS.items() for name in names},
    **dict.fromkeys(RESTORED, (Cause.WITHDRAWN, None)),
    **dict.fromkeys(ERASURE, (None, Cause.NOT_ERASURE)),
    **dict.fromkeys(_APPROVED, (None, Cause.PENDING)),
    **dict.fromkeys(_VERIFIED, (None, Cause.UNVERIFIED)),
}
"""For a yes-or-no column of this name: what yes means, and what no means."""

LAWS = {
    **dict.fromkeys(_set("gdpr eu_gdpr uk_gdpr dsgvo ds_gvo rgpd avg rodo eu uk"), Law.GDPR),
    **dict.fromkeys(_set("ccpa cpra ccpa_cpra california us_ca"), Law.CCPA),
}

# Safe to repeat in a message, though Efface doesn't act on them.
_HARMLESS = _set("""
    name first last title description notes comment comments remarks phone scope key state action
    category result outcome right sheet sheet1 sheet2 sheet3 tabelle1 tabelle2 summary archive
    updated due new open closed solved resolved done complete completed fulfilled processed progress
    escalated error failed expired duplicate other unknown maybe partial partially active inactive
    ready queued anonymize anonymise deactivate incident problem task offen erledigt lgpd pipeda
    still check checked cleared for or us with stop sending compiling secondary enriching core sub
    reviewed denial list lists document array scheduled grace period ends behalf""")
_KNOWN = frozenset(
    word
    for group in (
        *(EMAIL, ADDRESS, PERSON, NUMBER, PERSON_ID, STAFF, REQUEST_ID, REFERENCE, RECEIVED),
        *(CREATED, LAW, EXTENDED, TYPE_OR_STATUS, STEP, FLAG_CONTEXT, TENANT, _HARMLESS),
        *(YES, NO, FLAGS, LAWS, CHOICE, FREE_TEXT, _ENGLISH_ATTRIBUTE, _ENGLISH_NEUTRAL),
    )
    for entry in group
    for word in entry.split()
    if len(word) > 1 and not word.isdigit()
)
